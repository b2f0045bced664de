"""Tables as files for a spreadsheet."""

import pandas as pd

_FORMULA = tuple("=+-@\t\r")


def to_csv(table: pd.DataFrame) -> str:
    """Return the table as CSV in which a spreadsheet takes no text for a formula."""
    defused = {}
    for name, column in table.select_dtypes(exclude=["number", "bool"]).items():
        risky = [
            text for text in column.unique() if isinstance(text, str) and text.startswith(_FORMULA)
        ]
        if risky:
            defused[str(name)] = column.replace({text: f"'{text}" for text in risky})
    return table.assign(**defused).to_csv(index=False, lineterminator="\n")
