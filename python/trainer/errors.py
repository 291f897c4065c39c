class TrainerError(Exception):
    """A fault in the job's inputs or surroundings. Its message says what to change, so no traceback is shown."""
