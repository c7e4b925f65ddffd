"""Read a table into `Series`: its columns, numbers and dates, the role of each column, and the time step."""
