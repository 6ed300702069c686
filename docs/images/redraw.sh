#!/bin/sh
# Redraws the pictures of the README and the manual. It needs torch, Graphviz and Chromium.
set -eu
cd "$(dirname "$0")/../.."
images=docs/images
pages=$(mktemp -d)
trap 'rm -r "$pages"' EXIT

# Differences and findings are expected here.
exits_1() { "$@" || test $? = 1; }

screenshot() {
    test "$(id -u)" = 0 && as_root=--no-sandbox || as_root=
    chromium-headless-shell $as_root --disable-gpu --disable-background-networking --hide-scrollbars \
        --window-size="$2" --screenshot="$images/$1.png" "file://$pages/$1.html"
}

dot -Tpng -Gsize=12,12 -Gdpi=110 corpus/torchviz/decoder.dot -o $images/before.png
dotgrad collapse corpus/torchviz/decoder.dot -o $images/after.png
for model in unet mixture denoiser; do
    dotgrad collapse --run "corpus/$model.py" -o "$images/$model.png"
done
dotgrad collapse corpus/decoder.dot --color-by saved -o $images/cost.png
exits_1 dotgrad diff corpus/residual_cnn.dot corpus/residual_cnn_no_skip.dot -o $images/compare.png
exits_1 dotgrad diff --run --only values corpus/decoder.py corpus/decoder_port.py -o $images/port.png
exits_1 dotgrad watch -o "$pages/debug.html" corpus/training.py nan
screenshot debug 1100,810
dotgrad report corpus/residual_cnn.dot -o "$pages/report.html"
screenshot report 1100,800
