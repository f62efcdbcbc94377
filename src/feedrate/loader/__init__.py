"""`feedrate.DataLoader`. This is the way of a batch, from the sampler to the training step.

When an epoch begins:

1. `dataloader.py` checks the options and freezes them as a `config.LoaderConfig`.
2. `iterator.py` builds the epoch. `placement.py` bounds where its batches may be made, from what
   `inspection/` can tell of the dataset without running it.

For each batch, on the way out:

3. `order/` draws the batch's keys from the sampler, and makes a `jobs.BatchJob` with its seeds.
4. `scheduler.py` keeps enough jobs in flight. With "auto", `autoscaler.py` and `controller.py`
   tell it how many, and on how many workers.
5. `workers/pool.py` and `workers/dispatcher.py` hand the job to a process (`process.py`, whose
   far side is `server.py`), to such a process on a Ray node (`ray/`), or to a thread. With no
   workers, `workers/inline.py` runs it here.

And on the way back:

6. `fetch/fetcher.py` seeds the generators and **calls the dataset's `__getitem__`**, or its
   `fill_batch` if it is a `feedrate.BatchSource`.
7. `transport/collate.py` writes the samples into a shared buffer from `transport/buffers.py`. Only
   a small pickle crosses the socket, in a `jobs.BatchResult`.
8. A receiver thread in `workers/dispatcher.py` maps the buffer, and pins the batch if asked.
9. `scheduler.py` puts the results back in order. `epoch.py` moves the batch to the device
   (`device.py`), commits it to the order's cursor, and **returns it to the training loop**.

`order/checkpoint.py` saves that cursor as `state_dict`. `integrations/` puts this loader under
Accelerate and the Hugging Face Trainer. One rule holds throughout: timing may change how fast
batches come, and never what they hold.
"""
