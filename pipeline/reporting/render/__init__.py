"""The formats of a report: terminal, page, Markdown, CSV and JUnit."""
