"""Titles and numbers as spreadsheets and benchmark tools write them."""

import re
from dataclasses import dataclass

from pipeline.workloads.source import duration_us, real, whole

TIME_UNITS_US = {"time_ns": 1e-3, "time_us": 1.0, "time_ms": 1e3, "time_s": 1e6}
_TIME = re.compile(r"(?:(?:run)?time|latency|duration)[\s_(\[]+([nuµμm]?)s(?:ec)?\W*|([nuµμm])s")
_EXPONENT = re.compile(r"(\d)\.(\d{1,12})e\+?(\d{1,2})", re.IGNORECASE)
_GROUPED = re.compile(r"\d{1,3}([\s'’_]\d{3})+")
_GROUPED_BY_COMMAS = re.compile(r"[1-9]\d{0,2}(,\d{3})+")
_ZERO_FRACTION = re.compile(r"[.,](0|00|0000+)$")  # three zeros could be thousands


def plain_title(title: str) -> str:
    """In lower case, without punctuation or a remark in brackets. A time keeps its unit."""
    title = title.strip().lower()
    if time := _TIME.fullmatch(title):
        return f"time_{re.sub('[µμ]', 'u', time[1] or time[2] or '')}s"
    if title == "d_type":  # hipBLASLt's name for the output's type
        return "outdtype"
    return re.sub(r"\(.*\)|\[\d*\]:?|[\W_]", "", title)


def plain_cell(text: str) -> str:
    """pandas writes a column's 1 as 1.0 once any of its cells is empty."""
    return re.sub(r"^(\d+)\.0$", r"\1", text.strip().lower())


@dataclass(frozen=True)
class Numbers:
    """Spreadsheets add thousands marks and decimals. With semicolons, a comma is a decimal mark."""

    separator: str

    def size(self, name: str, text: str) -> int:
        digits = _ZERO_FRACTION.sub("", text)
        if self._is_grouped(digits):
            digits = re.sub(r"\D", "", digits)
        elif (parts := _EXPONENT.fullmatch(text)) and len(parts[2]) >= int(parts[3]):
            # With fewer digits, as in 1.53E+05, the size may have been rounded.
            digits = str(float(text)).removesuffix(".0")
        return whole(name, digits if digits.isdigit() else text)

    def scalar(self, name: str, text: str) -> float:
        return real(name, text.replace(",", "."))

    def time_us(self, text: str, unit_us: float) -> float | None:
        text = re.sub(r"[\s'’]", "", text)
        marks = re.findall("[.,]", text)
        if len(set(marks)) == 2:  # the first groups the thousands
            text = text.replace(marks[0], "")
        elif self._is_grouped(text):
            text = text.replace(",", "")
        return duration_us(text.replace(",", "."), unit_us)

    def _is_grouped(self, text: str) -> bool:
        by_commas = self.separator != ";" and _GROUPED_BY_COMMAS.fullmatch(text)
        return bool(by_commas or _GROUPED.fullmatch(text))
