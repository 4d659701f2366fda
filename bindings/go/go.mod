module pyfmrt

go 1.21
