"""What each `option.task` does, written once for every host."""
