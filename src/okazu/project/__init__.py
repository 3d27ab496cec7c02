"""What the commands do to a project, and what a start or a build needs of it."""
