#!/bin/sh
# Redraws the README's pictures. Run it from the top of the checkout.
set -eu
dot -Tpng -Gsize=12,12 -Gdpi=110 corpus/torchviz/decoder.dot -o docs/images/before.png
dotgrad collapse corpus/torchviz/decoder.dot -o docs/images/after.png
for model in unet mixture denoiser; do
    dotgrad collapse --run "corpus/$model.py" -o "docs/images/$model.png"
done
