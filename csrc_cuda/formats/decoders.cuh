// OLD
#pragma once
#include "formats/all.cuh"
