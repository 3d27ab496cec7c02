"""The files of examples that users train on, calibrate with and verify against."""
