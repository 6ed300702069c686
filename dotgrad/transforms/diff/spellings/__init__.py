"""Rewrites what takes several ops in one torch version, or on one device, and one op elsewhere.

A convolution with a bias is one op today, and was three with cuDNN:

    Convolution(x, weight, bias)        Add(CudnnConvolution(x, weight), View(bias))

Each rule lets one op absorb the rest. It does so only if nothing else uses the absorbed values, and
keeps their settings, so it cannot hide a change.
"""
