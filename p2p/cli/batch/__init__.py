"""`p2p batch`: picks one of its own commands."""

# Each is a module of this package with `add_arguments(parser)` and `run(args)`.
COMMANDS = {
    "run": "answer a file or a dataset in one worker",
    "init": "write a config to edit",
    "validate": "check a config and its data, and print samples",
    "create": "make a run folder from a config",
    "submit": "submit the parts that are not queued, running or done",
    "status": "show how a run or a worker is going",
    "cancel": "stop a run's jobs",
    "export": "write the answers beside their input rows, as a file or a Hub dataset",
    "part": "work on one part of a run; its job script calls this",
}
