"""The program of each tensor-parallel rank but the first. It loads its shard and runs the leader's steps."""

import logging
import os
import signal
import sys
import threading
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from batchgen.core.errors import Refused, Stopped
from batchgen.device.checks.self_check import CudaContextLost
from batchgen.device.config import DeviceConfig, find_platform
from batchgen.device.images import ImageEncoder
from batchgen.device.loader import ModelLoader
from batchgen.device.tensor_parallel import FollowerRank
from batchgen.model.checkpoint import Checkpoint


def follow(connection: Connection) -> None:
    """Serve the leader at the other end of `connection`, and exit when it hangs up."""
    inbox: SimpleQueue[Any] = SimpleQueue()

    def listen() -> None:
        # This has its own thread, so that the process ends with the leader even during an all-reduce.
        try:
            while True:
                inbox.put(connection.recv())
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    index, options, precision, rendezvous = inbox.get()
    try:
        config = DeviceConfig(find_platform(options.device), precision, options)
        checkpoint = Checkpoint(options.model, options.revision, options.max_length)
        rank = FollowerRank(index, config, rendezvous, connection.send, inbox.get)
        runner = ModelLoader(checkpoint.spec, config).load(checkpoint.weights, rank)
        # Each rank has a tower.
        runner.images = ImageEncoder(
            checkpoint, runner.decoder, config.platform, config.precision.torch_dtype
        )
        while True:
            runner.forward(inbox.get())
    except Refused as refusal:
        connection.send(refusal)
    except CudaContextLost as fault:  # The leader may be in an all-reduce, where it reads no message.
        logging.getLogger("batchgen").error(fault)
    except Stopped:
        pass  # Another rank has died, and the leader reports that.


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM):  # The leader needs this rank until it has saved its rows.
        signal.signal(number, signal.SIG_IGN)
    follow(Connection(int(sys.argv[1])))
