"""Records which columns of each file were read, for `kgc inspect`."""

from pathlib import Path

from kgc_ray.io.rows import Rows


class ColumnReport:
    """The chosen and the ignored columns of each table, by its file name and part."""

    def __init__(self) -> None:
        self.columns: dict[str, dict[str, str]] = {}  # file: role: column
        self.ignored_columns: dict[str, list[str]] = {}
        self._path_by_name: dict[str, Path] = {}

    def add(self, rows: Rows, names: list[str], indices: dict[str, list[int]]) -> None:
        """Record the columns `indices` of each role as chosen, and the other `names` as ignored.

        Without `names`, columns are recorded by their numbers from 1.
        """
        is_unique = self._path_by_name.setdefault(rows.path.name, rows.path) == rows.path
        key = ", ".join(filter(None, [rows.path.name if is_unique else "/".join(rows.path.parts[-2:]), rows.part]))
        names = names or [str(index + 1) for index in range(rows.cell_counts.max(initial=0))]
        labels = [name or str(index + 1) for index, name in enumerate(names)]
        chosen = {role: [labels[i] for i in used if i < len(labels)] for role, used in indices.items()}
        # A file that mixes nodes and edges is recorded twice, and ignores only what both of them ignore.
        previous = self.ignored_columns.pop(key, []) if key in self.columns else labels
        self.columns.setdefault(key, {}).update({role: ", ".join(used) for role, used in chosen.items() if used})
        used_labels = set().union(*chosen.values())
        if ignored := [label for label in previous if label not in used_labels]:
            self.ignored_columns[key] = ignored
