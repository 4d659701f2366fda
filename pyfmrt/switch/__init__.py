"""Carries a model from retiring fields over to arriving ones. docs/background/switching.md describes the method."""

from pyfmrt.switch.switch import SpaceSwitch

__all__ = ["SpaceSwitch"]
