"""What the user declares in models/ and adapters/, parsed and checked."""
