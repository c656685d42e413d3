"""Reads data files and turns them into batches of token ids.

A row passes through these modules, in this order. `scanning.scan` is the loop that takes it through them.

    sources         opens hub data, in-memory data, or the files that `shards` finds for a path or a glob
    files, tables   read each row as a dict: from JSON, Parquet or Arrow, or from CSV, Excel or plain text
    layouts         adds the standard columns, such as `prompt` and `completion`
    conversations   converts the messages in those columns to one format
    encoding        turns the row into the examples that a method needs, and truncates them
    templates       renders an example's chat as text
    tokens          tokenises that text
    datasets        splits the examples, which `cache` may hold on disk, and pads them into batches

`mixture` names several sources as one, and `order` chooses the examples of each training step.
"""
