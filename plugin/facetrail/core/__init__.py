"""Definitions that all packages use: errors, options, data types, geometry, landmark schemes and file output."""
