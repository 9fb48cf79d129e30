"""Recipes for the native libraries, building and loading them, and choosing a back end."""
