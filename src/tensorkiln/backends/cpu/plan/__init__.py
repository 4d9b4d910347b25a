"""From a region to a list of kernel launches: fusion, placement and the memory plan."""
