"""The other libraries, each at its best. They run in processes of their own."""
