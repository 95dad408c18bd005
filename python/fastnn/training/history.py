"""What `fit` returns."""

from itertools import zip_longest

from ..base.text_tables import format_html_table


class History(dict[str, list[float]]):
    """For each logged value, a list with an entry for each epoch. A notebook shows it as a table."""

    def _repr_html_(self) -> str:
        ends = 10
        rows = [
            [
                str(epoch),
                *(
                    "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
                    for value in values
                ),
            ]
            for epoch, values in enumerate(zip_longest(*self.values()), 1)
        ]
        if len(rows) > 3 * ends:
            rows[ends:-ends] = [["..."] * (1 + len(self))]
        return format_html_table([["epoch", *map(str, self)], *rows], ">" * (1 + len(self)))
