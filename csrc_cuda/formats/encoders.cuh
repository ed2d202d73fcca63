// OLD
#pragma once
#include "epilogue/epilogue.cuh"
#include "formats/all.cuh"
template <bool>
using MxEncoder = ToMxfp4AsBf16;
