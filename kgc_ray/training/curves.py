"""Training curves, as JSON for the model's manifest and as events for TensorBoard."""

import time
from pathlib import Path

from pydantic import BaseModel

from kgc_ray.storage import Directory

EVENTS_FILE = "events.out.tfevents.kgc"
_CURVE_FILE = "curve.json"


class Curve(BaseModel):
    """The training curves of one network. Each point is (step, value)."""

    loss: list[tuple[int, float]] = []  # mean since the previous point
    validation_mrr: list[tuple[int, float]] = []

    def save(self, directory: Directory) -> None:
        """Write the JSON file and the TensorBoard event file to `directory`."""
        directory.write_json(_CURVE_FILE, self.model_dump())
        with directory.write_atomically(EVENTS_FILE) as temporary_path:
            self.write_events(temporary_path)

    def write_events(self, path: Path) -> None:
        """Write TensorBoard events to `path` in step order, so that a rewrite appends to what TensorBoard has read."""
        from tensorboardX.proto import event_pb2, summary_pb2
        from tensorboardX.record_writer import RecordWriter

        writer = RecordWriter(str(path))
        for step, tag, value in sorted((step, tag, value) for tag, points in self for step, value in points):
            summary = summary_pb2.Summary(value=[{"tag": tag, "simple_value": value}])
            writer.write(event_pb2.Event(wall_time=time.time(), step=step, summary=summary).SerializeToString())
        writer.close()


def read_curves(work_directory: Directory, root_name: str) -> dict[str, Curve]:
    """Return every curve below `work_directory`, keyed by its subdirectory, or by `root_name` for the top level."""
    curves = {}
    for path in work_directory.list_files():
        if Path(path).name == _CURVE_FILE:
            subdirectory = path.removesuffix(_CURVE_FILE).strip("/")
            name = subdirectory.replace("-checkpoints", "").removeprefix("signals/") or root_name
            curves[name] = Curve(**work_directory.read_json(path))
    return curves
