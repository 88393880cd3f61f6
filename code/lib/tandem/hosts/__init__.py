"""What calls the engine. Hosts only translate."""
