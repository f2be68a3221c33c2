"""Chinese has these words and stock phrases. The lists are model-written."""

from duplex.session.languages.language import QUESTION_MARKS, Language

CHINESE = Language(
    interruption_hint="嗯。停。哦。等一下。对。不是。好的。",
    stop_words=(
        *("停", "暂停", "暫停", "等等", "等一下", "等一等", "等下", "稍等", "慢着", "慢著", "不对"),
        *("不對", "不是", "不要", "不用", "不行", "别说", "別說", "够了", "夠了", "取消"),
        *("打住", "stop"),
    ),
    backchannels=(
        *("嗯", "嗯哼", "哦", "噢", "喔", "啊", "呃", "对", "對", "对的", "對的", "是", "是的"),
        *("好", "好的", "好吧", "行", "没错", "沒錯", "不错", "不錯", "明白", "明白了", "知道了"),
        *("这样", "這樣", "ok", "okay"),
        # What recognisers write down for a noise.
        *("谢谢", "謝謝", "谢谢大家", "謝謝大家", "谢谢观看", "謝謝觀看", "再见", "再見"),
    ),
    answers=(
        *("是", "是的", "对", "對", "对的", "對的", "好", "好的", "行", "可以", "要", "没错"),
        *("沒錯", "没问题", "沒問題", "不", "不是", "不要", "不用", "不行", "没有", "沒有", "谢谢"),
        *("謝謝", "再说一遍", "再說一遍", "ok", "okay"),
    ),
    requests=("告诉我", "告訴我", "请确认", "請確認", "请说", "請說"),
    or_words=("还是", "還是", "或者"),
    greetings=("你好", "您好"),
    dangling_words=(
        *("和", "跟", "或者", "还有", "還有", "但是", "可是", "不过", "不過", "因为", "因為"),
        *("所以", "如果", "然后", "然後", "而且", "就是", "那个", "那個", "把", "从", "從", "给"),
        *("給", "我想", "我要", "呃"),
    ),
    digit_words=(
        *("零", "〇", "一", "幺", "二", "两", "兩", "三", "四", "五", "六", "七", "八", "九"),
    ),
    number_words=("十", "百", "千", "万", "萬"),
    # Recognisers often write no marks in Chinese, and this particle asks by itself.
    question_marks=(*QUESTION_MARKS, "吗", "嗎"),
    apology="抱歉，出了点问题。请您再说一遍好吗？",
    holding_phrase="请稍等。",
    silence_note="（用户有一段时间没有说话了。）",
)
