"""Shipping: what a Bento holds, its image, and the files for each deployment target."""
