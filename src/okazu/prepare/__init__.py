"""Everything that writes the store: importing, converting and quantizing."""
