"""Carries a model from retiring fields over to arriving ones. docs/switching.md describes the method."""

from pyfmrt.switch.switch import SpaceSwitch

__all__ = ["SpaceSwitch"]
