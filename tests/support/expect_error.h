#pragma once

#include <gmock/gmock.h>

#include "core/error.h"

// Expects `statement` to throw an Error whose message contains `text`.
#define EXPECT_ERROR(statement, text) \
  EXPECT_THAT([&] { statement; }, ::testing::ThrowsMessage<::tonic::Error>(::testing::HasSubstr(text)))
