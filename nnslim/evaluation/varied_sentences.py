"""English texts of many subjects, registers and lengths, written for this project by a language model."""

_TEXT = """
The central bank left interest rates unchanged, citing weak growth and falling inflation.
Policymakers decided against another rate rise because prices are cooling.
Quarterly revenue rose 12% to $4.3 billion, but margins narrowed on higher shipping costs.
Should I pay off my mortgage early or put the money into an index fund?
Invoice 20417 is now thirty days overdue; please remit payment by Friday.
The insurer refused the claim because the policy excludes flood damage.
Take one tablet twice daily with food, and do not drink alcohol during treatment.
The patient presented with fever, a productive cough and pain in the lower right chest.
early symptoms of type 2 diabetes
Vaccines train the immune system to recognize a pathogen without causing the disease.
My knee has been swollen since I twisted it on the stairs last week.
The trial found no significant difference in mortality between the two groups.
The tenant shall return the premises in the same condition, ordinary wear and tear excepted.
The appeals court overturned the conviction and ordered a new trial.
Can my landlord keep the deposit without giving a reason?
Either party may terminate this agreement with sixty days' written notice.
Personal data must not be stored for longer than its purpose requires.
Parliament passed the budget after an all-night debate.
Voters in three provinces go to the polls on Sunday.
Ceasefire talks resumed in Geneva although shelling continued along the border.
Thousands of nurses walked out on Tuesday in a dispute over pay.
A magnitude 6.1 earthquake struck off the coast, and no tsunami warning was issued.
TypeError: 'NoneType' object is not subscriptable
how to undo the last git commit but keep the changes
Add an index on the customer_id column to speed up the join.
The load balancer returns 502 errors whenever a container restarts.
def merge(left, right): return sorted(left + right)
Rotate the encryption keys every ninety days and revoke unused tokens.
Gradient descent updates each weight in the direction that lowers the loss.
My laptop won't connect to the wifi after the latest update.
I forgot my password and the reset link never arrives.
The parcel says delivered, but there is nothing on my porch.
Please cancel my subscription and refund the last charge.
Thanks so much, that fixed it!
Stainless steel water bottle, 750 ml, vacuum insulated, dishwasher safe.
These headphones sound great but the battery died after two months.
best budget running shoes for flat feet
The room was spotless and the staff went out of their way to help us.
We waited an hour for cold soup and a rude waiter.
Simmer the lentils with cumin and garlic for twenty minutes, then stir in the lemon juice.
What can I use instead of eggs in a chocolate cake?
Sourdough rises slowly because wild yeast is less vigorous than the commercial kind.
This wine has notes of black cherry and a long, dry finish.
Photosynthesis converts carbon dioxide and water into sugar, using energy from sunlight.
Nothing can escape from inside the event horizon of a black hole.
Every integer greater than one is a product of primes in exactly one way.
Titrate the solution with sodium hydroxide until the indicator turns pink.
Arctic sea ice has been shrinking for four decades as the oceans warm.
Octopuses have three hearts and can change color in a fraction of a second.
The printing press spread across Europe within fifty years of its invention.
Why did the Western Roman Empire collapse?
Caravans carried silk, paper and spices between China and the Mediterranean.
Kilimanjaro, in northern Tanzania, is the highest mountain in Africa.
cheap flights from Toronto to Lisbon in March
The 7:42 to Manchester is delayed because of a signal failure.
You need a visa and a passport that is valid for six more months.
Expect heavy snow above 800 meters, with gusts of up to 90 km/h overnight.
She scored twice in extra time to send her team into the final.
The pitcher struck out eleven batters in seven innings.
Keep your back straight and lower the bar slowly to the floor.
White sacrifices a bishop to open the long diagonal and mates in four.
The second movement begins with a quiet cello theme in D minor.
A bloated, joyless sequel that wastes a fine cast.
The painter's late landscapes dissolve into fields of pure color.
Rain tapped at the window as she read his letter for the last time.
The dragon circled the ruined tower and vanished into the mist.
Is it ever right to lie in order to protect someone?
Pilgrims fast from dawn until sunset and gather for prayer in the evening.
lol no way, are u serious?? that's hilarious
running late, be there in 10
I feel anxious all the time and I can't sleep.
Happy birthday, Grandma! We miss you and will visit soon.
Our toddler refuses to eat anything green.
Could we move tomorrow's meeting to 3 pm? I have a conflict in the morning.
We are hiring a senior accountant with five years of audit experience.
Students must submit the essay through the portal before midnight.
Set a timer for fifteen minutes.
Turn off the water supply before you loosen the valve under the sink.
The engine stalls at idle and the check engine light is flashing.
Prune apple trees in late winter, while they are still dormant.
Bright two-bedroom apartment with a balcony, close to the metro.
A brown dog is chasing a ball across the beach.
Two children are building a snowman in the yard.
Wind and solar farms supplied a third of the country's electricity last year.
Tighten the bolts to 45 Nm in a crosswise pattern.
Drought has cut the wheat harvest by almost half.
"""
_PARAGRAPHS = (
    "We study how sleep affects memory in older adults. Ninety volunteers learned word pairs and were tested after a "
    "night of sleep or a day awake. Recall was better after sleep, and the gain grew with the amount of deep sleep.",
    "Dear Ms. Okafor, thank you for your order. Unfortunately the oak table is out of stock until May. We can send the "
    "walnut version at the same price, or refund you in full. Please let us know which you prefer.",
    "At 02:14 a configuration change disabled the cache, and the database ran out of connections. Checkout was "
    "unavailable for 38 minutes. We rolled the change back, and now test such changes on one server first.",
    "The town grew up around a river crossing in the twelfth century and became rich on wool. After the railway passed "
    "it by, trade declined, which is why so many of its timber houses still stand today.",
)
VARIED_SENTENCES = (*_TEXT.strip().splitlines(), *_PARAGRAPHS)
