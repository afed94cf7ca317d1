"""The program of a stage's further workers. Its argument is a socket to the stage's process."""

import os
import pickle
import sys
from multiprocessing.connection import Connection

from p2p.engine import environment


def main(connection: Connection) -> None:
    # Before the slow import, so that the stage can go on to start its next worker.
    setup = connection.recv_bytes()
    environment.prepare_worker()
    from p2p.engine.stage.tensor_parallel import follow_first_worker

    follow_first_worker(connection, *pickle.loads(setup))


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
    os._exit(0)  # After a failure, torch's own teardown would wait for the device.
