"""Has pyarrow, Polars and Pillow write the fixtures of their formats."""

import datetime
import decimal
from pathlib import Path

import numpy as np
import polars
import pyarrow
import pyarrow.parquet
from PIL import Image

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"


def main() -> None:
    table = pyarrow.table(
        {
            "id": pyarrow.array([2**63 + 1, None, 7], pyarrow.uint64()),
            "size": [1.5, None, -2.0],
            "flag": [True, False, None],
            "city": ["Köln", None, "Köln"],
            "price": [decimal.Decimal("-12.50"), None, decimal.Decimal("0.25")],
            "day": [datetime.date(2024, 1, 31), None, datetime.date(1969, 12, 31)],
            "at": [datetime.datetime(2024, 1, 31, 18), None, None],
            "tokens": [[1, 2], [], None],
        }
    )
    flat = table.drop_columns("tokens")
    pyarrow.parquet.write_table(table, FIXTURES / "pyarrow.parquet", store_schema=False, write_statistics=False)
    encodings = {"id": "DELTA_BINARY_PACKED", "city": "DELTA_BYTE_ARRAY", "size": "BYTE_STREAM_SPLIT"}
    pyarrow.parquet.write_table(
        flat,
        FIXTURES / "pyarrow_v2.parquet",
        compression={"id": "none", "city": "none", "size": "gzip", "flag": "lz4", "day": "zstd"},
        data_page_version="2.0",
        use_dictionary=False,
        column_encoding=encodings,
        store_schema=False,
        write_statistics=False,
    )
    polars.DataFrame(flat).write_parquet(FIXTURES / "polars.parquet")

    pixels = (np.arange(3 * 5 * 3).reshape(3, 5, 3) * 5).astype("u1")
    for extension in ("bmp", "gif", "webp"):
        Image.fromarray(pixels).save(FIXTURES / f"ramp.{extension}", lossless=True)


if __name__ == "__main__":
    main()
