"""What runs in the server image: block servers, the gateway, and swarms of local processes."""
