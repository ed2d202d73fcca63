// Every format's decoder and encoder, for a kernel's config to name. formats/decoder.cuh and
// formats/encoder.cuh say what those offer.
#pragma once
#include "formats/fp8.cuh"
#include "formats/integers.cuh"
#include "formats/microscaled.cuh"
#include "formats/nvfp4.cuh"
#include "formats/plain.cuh"
