"""What `mixfleet fetch` has brought to each host."""

from collections.abc import Mapping, Sequence

from rich.table import Column, Table

from mixfleet.common.units import format_bytes
from mixfleet.executor.checkpoints import FetchReport


def fetched_report(stocks: Mapping[str, Sequence[FetchReport]]) -> Table:
    figures = (Column(name, justify="right", no_wrap=True) for name in ("Files", "Size"))
    table = Table("Host", *figures, Column("Folder", overflow="fold"), box=None, pad_edge=False)
    for host, held in stocks.items():
        for stock in held:
            files = f"{len(stock.files)} of {stock.files_in_checkpoint}"
            table.add_row(host, files, format_bytes(stock.weight_bytes), stock.folder)
        if not held:
            table.add_row(host, "0", "", "The plan leaves it idle.")
    return table
