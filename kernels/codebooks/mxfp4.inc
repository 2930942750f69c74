// The values of MXFP4's codes, doubled: E2M1 of the Open Compute Project's Microscaling Formats, version 1.0.
0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12
