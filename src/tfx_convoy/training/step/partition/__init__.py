"""Rewrites a step that was traced on the whole batch into the step of one replica.

Each tensor gets a placement, and a table of rules says which ops may work on a part. Any other op
gets its inputs whole, which is always right. Nothing is ever run to find out.
"""
