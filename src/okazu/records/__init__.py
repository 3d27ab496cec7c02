"""The one reader of users' data files, for training, calibration, verification and batches."""
