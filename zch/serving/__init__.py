"""What workers and gateways share as servers, and the gateway."""
