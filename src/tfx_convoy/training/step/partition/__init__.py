"""Rewrites a step that was traced on the whole batch into the step of one replica.

Each tensor gets a placement, and a table of rules says which ops may work on a part. Any other op
gets its inputs whole, which is always right. Nothing is ever run to find out.

The rules rewrite the graph. If they only certified a trace on a replica's rows, one op with no rule
would cost the whole step's speed.

If a replicated tensor meets a split one, the ops that make it are split too, so the gradient of a
mean is never as large as the batch. A gather is an all-reduce of parts among zeros, which every
reducer can do with the same bits. A table's gradient is gathered entry by entry, since Keras's
optimizers work on each entry and not on their sum.
"""
