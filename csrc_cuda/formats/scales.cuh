// OLD
#pragma once
#include "epilogue/scaled.cuh"
#include "formats/all.cuh"
constexpr int kMxBlock = 32;
