"""A study's report. Each module imports only those before it:

statistics, footnotes, analysis, findings, tables, paper_table, frames, rendering, plugins, figures, report, upload.
"""
