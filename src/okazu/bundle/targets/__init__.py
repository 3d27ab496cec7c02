"""One module for each place to deploy to. Each turns an order into files, and does nothing else."""
