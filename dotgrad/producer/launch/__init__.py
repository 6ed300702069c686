"""Running a user's file: a model for `export`, a training script for `record`."""
