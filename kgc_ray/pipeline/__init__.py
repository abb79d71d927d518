"""Recipes, and the stages of each method in order."""
