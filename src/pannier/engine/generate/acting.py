"""Does to the KV cache what the scheduler has decided."""

from pannier.engine.generate.snapshot_io import SnapshotIO
from pannier.engine.llama.context import Context
from pannier.engine.schedule import actions


def carry_out(todo: list[actions.Action], context: Context, snapshots: SnapshotIO) -> None:
    for action in todo:
        match action:
            case actions.Cut(slot, position, checkpoint):
                context.cut(slot, position, checkpoint)
            case actions.Copy(source, slot):
                context.copy(source, slot)
            case actions.Mark(slot, checkpoint):
                context.mark(slot, checkpoint)
            case actions.Save():
                snapshots.save(action)
            case actions.Fetch(snapshot_id):
                snapshots.fetch(snapshot_id)
            case actions.Restore():
                snapshots.restore(action)
    if not context.can_rewind:
        snapshots.keep_within_loan()
