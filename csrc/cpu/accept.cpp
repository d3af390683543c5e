#include "cpu/ranks.h"
#include "cpu/realign.h"

namespace specdec::realign {

void accept(const Logits& logits, Matrix draft, int64_t* lengths, int64_t* next_tokens, int threads) {
  const auto find = logits.size == 2 ? argmax<int16_t> : logits.size == 4 ? argmax<int32_t> : argmax<int64_t>;
  const int64_t rows = logits.shape[0], drafts = logits.shape[1] - 1, vocabulary = logits.shape[2];
  for_each_task(rows, rows * (drafts + 1) * vocabulary * logits.size, threads, [&](int64_t row) {
    for (int64_t length = 0;; ++length) {
      const char* scores = logits.data + row * logits.strides[0] + length * logits.strides[1];
      const int64_t token = find(scores, vocabulary, logits.strides[2], logits.infinity);
      if (length == drafts || token != draft.at<int64_t>(row, length)) {
        lengths[row] = length;
        next_tokens[row] = token;
        return;
      }
    }
  });
}

}  // namespace specdec::realign
