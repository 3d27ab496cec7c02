"""What the tests share: projects, processes, and scripts for the environment with torch."""
