"""Tools that consume landmark tables (export, clips, visualization), and the installation check and benchmark."""
