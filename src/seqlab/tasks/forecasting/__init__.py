"""Forecasting the next steps of a series."""

from seqlab.tasks.forecasting.task import Forecasting

__all__ = ["Forecasting"]
