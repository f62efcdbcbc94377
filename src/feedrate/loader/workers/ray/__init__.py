"""Workers on a Ray cluster, for `worker_method="ray"`.

Each actor holds one CPU of the cluster, and forks the same worker process that a local loader has.
So a batch is made by the same code on any machine, an epoch gets new workers without waiting for
new actors, and several workers that mostly wait can share a CPU.

    in the trainer   `connection.py` finds or starts the cluster
                     `actors.py` holds as many of its CPUs as the process's loaders claim
                     `shipment.py` pickles the dataset, and `own_code.py` adds the program's modules
                     `worker.py` is the dispatcher's handle on one worker
    on a node        `host.py` is the actor

Only the first two import Ray.
"""
