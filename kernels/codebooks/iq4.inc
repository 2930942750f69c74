// The values of IQ4_NL's and IQ4_XS's codes. By Iwan Kawrakow and the ggml authors (MIT licence).
-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
