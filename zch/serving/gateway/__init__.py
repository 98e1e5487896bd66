"""A gRPC server that routes and pools lookups for clients that have only gateway.proto."""
