// int8, summed in int32. Its per-tensor or per-channel scales, if any, are the epilogue's.
#pragma once
#include "formats/format.h"

struct Int8 : PlainFormat<u8, operand::I8, int> {};
